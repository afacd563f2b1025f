"""What happens to a result on its way into a sum, and to the sum on its way out."""
