"""An example trainvitals plugin."""
