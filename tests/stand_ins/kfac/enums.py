from enum import Enum

DistributedStrategy = Enum("DistributedStrategy", "COMM_OPT MEM_OPT HYBRID_OPT")
