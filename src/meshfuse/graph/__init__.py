"""Reading and editing FX graphs as Dynamo captures them: before autograd, writes and all."""
