return require("shardlens.config")
