"""What the cloud and appliance targets share."""
