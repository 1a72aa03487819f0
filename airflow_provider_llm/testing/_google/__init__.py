"""Stand-ins for the Gemini API, Vertex AI and Cloud Storage."""
