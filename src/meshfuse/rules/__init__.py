"""One rewrite a file. `compiler.pipeline` lists them in order."""
