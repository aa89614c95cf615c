from fedthorn.tasks.images.networks import NETWORKS, small_cnn

__all__ = ["NETWORKS", "small_cnn"]
