"""The `meshfuse` command: arguments and printing only."""
