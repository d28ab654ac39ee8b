"""What users look at: pictures, pages, and samples on disk."""
