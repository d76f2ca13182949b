"""Multiple imputation around any analysis."""
