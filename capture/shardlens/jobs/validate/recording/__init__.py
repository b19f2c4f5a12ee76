"""Records a rank with real numbers."""
