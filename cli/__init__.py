"""The qnn-passes command. It imports torch and qnn_passes only inside commands, so that --help answers at once."""
