"""The guest as the only node of a real cluster, whose control plane and monitoring xtask runs beside it."""
