"""`--tune`: keep the rewrites that are faster on this device and these inputs."""
