"""The Gemini API's `streamGenerateContent` protocol."""
