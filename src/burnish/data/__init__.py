"""Records to batches: order, augmentation and the feature cache."""
