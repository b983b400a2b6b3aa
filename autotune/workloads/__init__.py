"""Where shapes come from: model presets and config.json files."""
