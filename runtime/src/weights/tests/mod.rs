mod checkpoint;
mod random;
