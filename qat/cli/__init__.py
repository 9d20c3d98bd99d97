"""The `qat` command, a file per subcommand. TensorFlow loads only once one of them runs."""
