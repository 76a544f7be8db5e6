//! The protobuf between filter and agent.
