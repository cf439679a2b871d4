"""What stands in for AMD's scripts."""
