package e2b

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

const (
	// contextsFolder has a file for each context that was asked for, so that those go wherever the sandbox's files do.
	contextsFolder = "/var/lib/e2b/contexts"
	maxContexts    = 64
)

// codeContext's interpreter starts with its first cell. A language's default context has the language as its id.
type codeContext struct {
	ID       string `json:"id"`
	Language string `json:"language"`
	Cwd      string `json:"cwd"`
}

// ourLanguages gives Sandpit's name for each of E2B's that has contexts.
var ourLanguages = map[string]string{"python": "python", "javascript": "node", "typescript": "typescript", "bash": "bash", "r": "r", "java": "java"}

func (c codeContext) interpreter() sandboxio.Selector {
	return sandboxio.ByTag(sandboxio.ContextTag + ourLanguages[c.Language] + "/" + c.ID)
}

func (v *visit) defaultContext(language string) (codeContext, error) {
	language = strings.ToLower(cmp.Or(language, "python"))
	language = cmp.Or(map[string]string{"js": "javascript", "ts": "typescript"}[language], language)
	if ourLanguages[language] == "" {
		return codeContext{}, invalid("the language %.32q is not supported; there are python, javascript, typescript, bash, r and java", language)
	}
	folder, err := v.absolute("")
	return codeContext{language, language, folder}, err
}

func (v *visit) findContext(id string) (found codeContext, err error) {
	if ourLanguages[id] != "" {
		return v.defaultContext(id)
	}
	unknown := refuse(http.StatusNotFound, "the context %.64q does not exist", id)
	if jobs.CheckID(id) != nil {
		return found, unknown
	}
	file, err := v.root().Read(v.Context(), path.Join(contextsFolder, id))
	if err != nil {
		return found, cmp.Or[error](unlessRefusal(err), unknown)
	}
	defer file.Close()
	if json.NewDecoder(io.LimitReader(file, 32<<10)).Decode(&found) != nil || found.ID != id || ourLanguages[found.Language] == "" {
		return found, unknown
	}
	return found, nil
}

// contextIDs gives those that were asked for, oldest first.
func (v *visit) contextIDs() (ids []string, err error) {
	files, err := v.root().List(v.Context(), contextsFolder, 1)
	for _, file := range files[:min(len(files), maxContexts)] {
		ids = append(ids, file.Name)
	}
	return ids, unlessRefusal(err)
}

func listContexts(v *visit) error {
	ids, err := v.contextIDs()
	if err != nil {
		return err
	}
	all := []codeContext{}
	for _, id := range slices.Concat([]string{"python", "javascript"}, ids) {
		if found, err := v.findContext(id); err == nil {
			all = append(all, found)
		} else if _, unknown := errors.AsType[*apiError](err); !unknown {
			return err
		}
	}
	return v.Reply(http.StatusOK, all)
}

func createContext(v *visit) error {
	var request struct {
		Language string `json:"language"`
		Cwd      string `json:"cwd"`
	}
	if err := v.decode(&request); err != nil {
		return err
	}
	made, err := v.defaultContext(request.Language)
	if err != nil {
		return err
	}
	if made.Cwd, err = v.absolute(request.Cwd); err != nil {
		return err
	}
	if info, err := v.root().Resolve(v.Context(), made.Cwd); err != nil || info.Type != jobs.TypeFolder {
		return cmp.Or[error](unlessRefusal(err), invalid("cwd: there is no folder %.200q", made.Cwd))
	}
	if ids, err := v.contextIDs(); err != nil || len(ids) == maxContexts {
		return cmp.Or[error](err, refuse(http.StatusTooManyRequests, "the sandbox has %d contexts, which is the limit; remove one first", maxContexts))
	}
	made.ID = jobs.NewID()
	text, _ := json.Marshal(made) // It holds only strings.
	if _, err := v.root().Write(v.Context(), path.Join(contextsFolder, made.ID), 0, bytes.NewReader(text)); err != nil {
		return err
	}
	return v.Reply(http.StatusOK, made)
}

// stopInterpreter does so for the context in the URL.
func (v *visit) stopInterpreter() (codeContext, error) {
	found, err := v.findContext(v.Request.PathValue("id"))
	if err != nil {
		return found, err
	}
	if err := v.inside.Kill(v.Context(), found.interpreter()); !errors.Is(err, fs.ErrNotExist) {
		return found, err
	}
	return found, nil
}

func restartContext(v *visit) error {
	_, err := v.stopInterpreter()
	return v.done(err)
}

func removeContext(v *visit) error {
	found, err := v.stopInterpreter()
	if err == nil && found.ID != found.Language {
		err = v.root().Remove(v.Context(), path.Join(contextsFolder, found.ID))
	}
	return v.done(err)
}
