"""Parameters of which a rank holds only a shard (level "p_g_os"), and their gathered copies."""
