"""Where shapes come from: model presets, config.json files and CSV tables."""
