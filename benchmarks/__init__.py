"""Times ckptflow and its peers as whole processes. See docs/performance.md."""
