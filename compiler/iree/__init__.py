"""The front end for what IREE prints. It yields ordinary functions, so no later stage knows of IREE."""
