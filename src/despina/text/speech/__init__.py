"""Speech to text: from a sound's file to Whisper's requests, and from its tokens to segments."""
