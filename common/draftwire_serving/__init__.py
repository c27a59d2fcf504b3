"""What both services need around their work: settings, listeners, access control and telemetry."""
