"""Inverse-probability weights for nonresponse, dropout and treatment, and their augmentation."""
