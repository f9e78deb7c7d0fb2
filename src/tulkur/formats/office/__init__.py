"""Office Open XML packages: the code that DOCX and PPTX share."""
