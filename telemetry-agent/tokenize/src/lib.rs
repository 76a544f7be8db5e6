//! Turns a chat request into the token ids its model would see.
