package jobs

import "encoding/json"

// Command is either an argument vector or a line for the shell. In JSON it is an array or a string.
type Command struct {
	Argv  []string
	Shell string
}

// IsZero reports whether no command is set.
func (c Command) IsZero() bool { return c.Argv == nil && c.Shell == "" }

// MarshalJSON writes an array for Argv and a string for Shell.
func (c Command) MarshalJSON() ([]byte, error) {
	if c.Argv != nil {
		return json.Marshal(c.Argv)
	}
	return json.Marshal(c.Shell)
}

// UnmarshalJSON reads an array into Argv and a string into Shell.
func (c *Command) UnmarshalJSON(data []byte) error {
	*c = Command{}
	if len(data) > 0 && data[0] == '[' {
		return json.Unmarshal(data, &c.Argv)
	}
	return json.Unmarshal(data, &c.Shell)
}
