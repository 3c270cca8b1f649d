from meshfuse.cli.app import app

app(prog_name="meshfuse")
