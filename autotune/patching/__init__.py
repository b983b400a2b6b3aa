"""What is behind `autotune.patch_transformers`. Only this folder imports transformers."""
