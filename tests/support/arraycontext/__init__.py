"""What the tests of the array context share."""
