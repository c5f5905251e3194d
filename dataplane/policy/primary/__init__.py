"""Policy on pods' primary interfaces, enforced by an nftables table on the node. Read `node_table` first."""
