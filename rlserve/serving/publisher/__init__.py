"""The one actor that numbers versions, stores them, and broadcasts them to the workers."""
