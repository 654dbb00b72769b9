"""Dynamic programming for finite MDPs with known transitions."""
