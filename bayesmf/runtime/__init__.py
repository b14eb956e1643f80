"""What any computation needs: checks of options and memory, threads, a cluster and progress."""
