"""What runs on the training thread: the Recorder and its clocks."""
