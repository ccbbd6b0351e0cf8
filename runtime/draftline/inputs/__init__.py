"""What users give: options and files, checked."""
