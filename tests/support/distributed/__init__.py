"""What the tests of many ranks share."""
