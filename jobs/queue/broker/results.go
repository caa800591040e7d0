package broker

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/jsonstream"
)

// answersHeader holds the sequence of the job message that a result answers. Several messages can
// share an id, and only this tells a publisher its own answer from another's.
const answersHeader = "Sandpit-Answers"

// maxResultBytes is above any result: the most output and inline artifacts, with every byte escaped.
const maxResultBytes = 512 << 20

// PublishResult answers the job message with sequence answers, or none if that is 0.
func (b *Broker) PublishResult(ctx context.Context, result jobs.Result, answers uint64) error {
	data, err := b.encodeResult(ctx, result)
	if err != nil {
		return err
	}
	_, err = b.store(ctx, &nats.Msg{
		Subject: resultsChannel.subject(result.Queue, result.ID),
		Header:  nats.Header{answersHeader: {strconv.FormatUint(answers, 10)}},
		Data:    data,
	})
	return err
}

// encodeResult encodes a result to fit one message, with the whole in the object store if need be.
func (b *Broker) encodeResult(ctx context.Context, result jobs.Result) ([]byte, error) {
	data, size, err := jsonstream.Measure(result, b.maxBodyBytes())
	if err != nil || data != nil {
		return data, err
	}
	name, err := b.putDocument(ctx, ObjectResult, result.Queue, result.ID, jsonOf(result), size)
	drop := dropContent
	switch {
	case errors.Is(err, ErrBucketFull):
		// Waiting for room would hold the job's slot, for days perhaps. The record has the whole.
		drop = dropUnstoredContent
	case err != nil:
		return nil, err
	default:
		result.Object = name
	}
	for _, shrink := range []func(*jobs.Result){drop, dropLists} {
		shrink(&result)
		if data, err = encode(result); err != nil || len(data) <= b.maxBodyBytes() {
			break
		}
	}
	return data, err
}

func dropContent(result *jobs.Result) {
	result.Output, result.Displays, result.Cell = smallStreams(result.Output), nil, nil
	result.Steps = slices.Clone(result.Steps)
	for i := range result.Steps {
		result.Steps[i].Output = smallStreams(result.Steps[i].Output)
	}
	result.Tests = slices.Clone(result.Tests)
	for i := range result.Tests {
		// Even small streams add up, and the verdicts of all tests are worth more than the output of some.
		kept := result.Tests[i].Output
		result.Tests[i].Output = jobs.Output{StdoutDropped: kept.StdoutDropped, StderrDropped: kept.StderrDropped}
	}
	result.Artifacts = slices.Clone(result.Artifacts)
	for i := range result.Artifacts {
		result.Artifacts[i].Base64 = nil
	}
}

// dropUnstoredContent is dropContent for a result that has no object, and so must say what it lacks.
func dropUnstoredContent(result *jobs.Result) {
	whole := *result
	dropContent(result)
	countDropped(&result.Output, whole.Output)
	for i := range result.Steps {
		countDropped(&result.Steps[i].Output, whole.Steps[i].Output)
	}
	for i := range result.Tests {
		countDropped(&result.Tests[i].Output, whole.Tests[i].Output)
	}
	result.Artifacts = slices.DeleteFunc(result.Artifacts, func(artifact jobs.Artifact) bool { return artifact.Object == "" })
	result.ArtifactsOmitted = "output and artifacts were left out of this message, as " + ErrBucketFull.Error() + "; the HTTP API has them"
}

func countDropped(kept *jobs.Output, whole jobs.Output) {
	if kept.Stdout == "" {
		kept.StdoutDropped += int64(cmp.Or(len(whole.StdoutBase64), len(whole.Stdout)))
	}
	if kept.Stderr == "" {
		kept.StderrDropped += int64(cmp.Or(len(whole.StderrBase64), len(whole.Stderr)))
	}
}

func smallStreams(output jobs.Output) jobs.Output {
	const small = 2048
	// A run of invalid bytes becomes one character, so the text can be short while the exact bytes are long.
	if max(len(output.Stdout), len(output.StdoutBase64)) > small {
		output.Stdout, output.StdoutBase64 = "", nil
	}
	if max(len(output.Stderr), len(output.StderrBase64)) > small {
		output.Stderr, output.StderrBase64 = "", nil
	}
	return output
}

func dropLists(result *jobs.Result) {
	result.Steps, result.Tests, result.Artifacts, result.Egress = []jobs.StepResult{}, nil, []jobs.Artifact{}, []jobs.Egress{}
}

// decodeResult decodes a result message, and fetches the whole if it lies in the object store.
func (b *Broker) decodeResult(ctx context.Context, queue string, data []byte) (jobs.Result, error) {
	var result jobs.Result
	if err := json.Unmarshal(data, &result); err != nil {
		return jobs.Result{}, fmt.Errorf("read a result: %w", err)
	}
	if result.Object == "" {
		return result, nil
	}
	var whole jobs.Result
	err := b.readObject(ctx, queue, result.Object, maxResultBytes, func(content io.Reader, _ int64) error {
		return jsonstream.Decode(content, &whole)
	})
	if err != nil {
		return jobs.Result{}, fmt.Errorf("fetch the result %s: %w", result.Object, err)
	}
	return whole, nil
}

// OpenArtifact reads one of a result's artifacts, wherever it lies.
func (b *Broker) OpenArtifact(ctx context.Context, result jobs.Result, path string) (content io.ReadCloser, size int64, err error) {
	for _, artifact := range result.Artifacts {
		if artifact.Path != path {
			continue
		}
		if artifact.Object == "" {
			return io.NopCloser(bytes.NewReader(artifact.Base64)), artifact.Size, nil
		}
		content, size, err = b.OpenObject(ctx, result.Queue, artifact.Object)
		if errors.Is(err, ErrNotFound) {
			err = fmt.Errorf("artifact %q has expired: %w", path, err)
		}
		return content, size, err
	}
	return nil, 0, fmt.Errorf("artifact %q: %w", path, ErrNotFound)
}
