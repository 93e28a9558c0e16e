"""The bookkeeping around Algorithm 1, and the auxiliary losses."""
