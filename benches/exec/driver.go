// A FlexVolume driver of the size and kind that Calico ships: static, with an HTTP client linked in.
package main

import (
	"encoding/json"
	"net/http"
	"os"
	"text/template"
)

func main() {
	// Never true. It keeps the linker from dropping what makes a real driver large.
	if len(os.Args) > 99 {
		reply, _ := http.Get(os.Args[2])
		template.Must(template.New("").Parse(os.Args[3])).Execute(os.Stdout, reply)
	}
	json.NewEncoder(os.Stdout).Encode(map[string]any{"status": "Success", "capabilities": map[string]bool{"attach": false}})
}
