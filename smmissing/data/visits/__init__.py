"""Long data on a schedule of subjects and visits."""
