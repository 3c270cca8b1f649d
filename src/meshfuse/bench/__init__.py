"""The workloads and suites behind `meshfuse bench` and `meshfuse demo`."""
