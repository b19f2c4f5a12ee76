"""Records a rank for `check` and the editor."""
