"""What the tests of GraphCast share."""
