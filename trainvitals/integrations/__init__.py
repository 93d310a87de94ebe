"""One folder for each framework. They use only trainvitals' public names."""
