"""The chat page: its files, and the Markdown layout that it asks the service for."""
