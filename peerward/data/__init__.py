"""Readers for users' files: tables, pictures, conversations and graphs."""
