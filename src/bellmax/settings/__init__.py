"""The agents' settings, with their defaults and validators. docs/settings.md describes each."""
