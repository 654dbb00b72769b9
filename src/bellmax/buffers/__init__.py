"""One ring of experience, and the samplers that draw from it."""
