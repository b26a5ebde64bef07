"""The quantize stage: annotation, calibration and conversion through PT2E."""
